"""The environment in which elementwise programs are written, and the screen that scores them."""
