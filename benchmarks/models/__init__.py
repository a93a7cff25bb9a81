"""Networks that no library provides in the form that the papers use."""
