"""The constraints that an operator's valid calls meet, and how they are inferred."""
