"""The fault lab: retry policies and deadreckon in matched worlds. docs/how-it-works/lab.md has the method."""
