"""What looking back costs, beside the plain step and the best loop written by hand."""
