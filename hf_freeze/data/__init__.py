"""Reading the user's data ahead of Trainer, where that runs no code of the user's."""
