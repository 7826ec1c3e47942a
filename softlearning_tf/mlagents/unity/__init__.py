"""The bridge to a Unity player or the Editor, and the messages that demos share with it."""
