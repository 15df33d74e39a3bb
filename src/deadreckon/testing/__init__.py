"""Ways to try deadreckon: the demo, rehearsals, the fault lab and the simulator."""
