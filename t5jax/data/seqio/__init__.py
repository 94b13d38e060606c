"""Interoperation with SeqIO and TensorFlow, which only this package imports."""
