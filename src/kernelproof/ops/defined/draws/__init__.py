"""The values of the inputs for each call, and the maps that expand them along free axes and pools."""
