//! The namespace lab that the tests, the demo and the benchmarks share.
