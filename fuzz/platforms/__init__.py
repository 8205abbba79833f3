"""Runs quantkit as on other machines: Linux on Arm under qemu, and Windows under Wine."""
