"""`parallel`: ranks share each step, by tokens (Ulysses and ring attention), by samples or by guidance branch."""
