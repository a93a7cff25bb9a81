"""How well one run's record finds wrong labels, beside cleanlab and the aum package."""
