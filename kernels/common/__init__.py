"""What every backend needs in order to compile."""
