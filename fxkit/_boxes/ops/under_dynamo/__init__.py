"""A box's call in code that Dynamo traces. Importing a module of this package imports Dynamo."""
