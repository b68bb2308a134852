"""Who is examined. Only this package imports a runtime, and only once it is chosen."""
