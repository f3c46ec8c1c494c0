"""All that more than one test file uses. Test files never import each other."""
