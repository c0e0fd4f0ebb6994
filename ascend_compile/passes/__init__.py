"""The passes that serve both targets. compiler/pass_list.py puts them in order."""
