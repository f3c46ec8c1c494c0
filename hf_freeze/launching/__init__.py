"""Running a command that has never heard of this package, with every Trainer that it starts frozen."""
