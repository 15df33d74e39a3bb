"""The tools that every task of our agent has."""
