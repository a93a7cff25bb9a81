"""The experiments of Bontonou et al. (2019), with two metric-learning losses as peers."""
