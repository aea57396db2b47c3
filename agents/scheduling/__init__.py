"""Learns to schedule kernels for one card: it collects timings, fits a cost model, and trains."""
