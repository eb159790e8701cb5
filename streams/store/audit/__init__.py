"""What an auditor asks of the ledger: verification, heads, proofs and exports."""
