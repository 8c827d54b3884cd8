//! kvrope
