"""Plain callables as operators: functions, `autograd.Function` and `nn.Module` classes."""
