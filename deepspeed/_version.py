__version__ = "0.20.3+indep.1"
