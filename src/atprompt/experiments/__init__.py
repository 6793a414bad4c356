"""Many runs: protocols, sweeps and reports."""
