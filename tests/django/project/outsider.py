raise AssertionError("a message had this module imported")
