"""Running a chat template, and those that have a name. text/chat.py uses both."""
