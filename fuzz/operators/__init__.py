"""The feedback-guided search for calls that an operator accepts, given only its schema."""
