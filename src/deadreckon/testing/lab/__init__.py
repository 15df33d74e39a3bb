"""The fault lab: retry policies and deadreckon in matched worlds. docs/lab.md has the method."""
