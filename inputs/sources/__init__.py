"""Where samples come from: impression rows or an event log, behind one interface."""
