"""The experiments of Bontonou et al. (2019), and retrieval, beside metric-learning losses."""
