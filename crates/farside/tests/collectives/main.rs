//! Teams and collectives, tested with real processes.

mod background;
mod failures;
mod job;
mod joining;
mod numbers;
mod reference;
mod results;
