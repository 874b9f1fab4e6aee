"""Models in other libraries' formats."""
