"""An estimator's fit, in the workers."""
