"""Every comparison that gets more room than `assert_accurate`'s default, in roundings, and why."""

ALLOWANCES = {
    # The tangent of the logits, or their cotangent, is itself rounded to 16 bits on the way.
    "two 16-bit roundings": 2.2,
    # Sums of terms of both signs, each with an f32 kernel's error, in which the terms cancel.
    "f32 higher derivative": 512,
}
