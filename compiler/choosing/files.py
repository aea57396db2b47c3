POLICY_FILE, COSTS_FILE = "policy.npz", "costs.npz"
