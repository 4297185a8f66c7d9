"""What passes between a rank and its monitor or notebook, typed once."""
