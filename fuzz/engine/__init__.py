"""The campaign loop, the providers of its cases, and the scheduling of campaigns on workers."""
