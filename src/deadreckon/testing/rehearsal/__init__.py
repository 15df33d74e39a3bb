"""`deadreckon rehearse`: tries a user's own tools against the results that a plan expects."""
