"""The user's data files and Hub data sets, as `plan` reads them: rows, examples, chats and tokens."""
