"""Take a call apart into its operands and a description of all the rest."""
