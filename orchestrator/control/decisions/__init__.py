"""What the controller does next. Pure functions, which the fault simulation runs too."""
