//! Least latency: steers each share towards the inverse of the backend's cost,
//! which is its probe time x (1 + reported load).
//!
//! Sending less lowers a backend's cost, late and steeply, so a plain inverse would swing.
//! Costs are smoothed, small errors are left alone, and a backend's steps shrink whenever they
//! reverse. Only ratios within the pool count, so overload everywhere changes nothing.
//! Costs, levels, errors and caution are natural logarithms.

use std::{mem, time::Duration};

use super::{Backend, FULL_SHARE};

/// Added to every probe time, because differences well below it are jitter.
const LATENCY_FLOOR: Duration = Duration::from_millis(1);
/// The weight of a new measurement.
const SMOOTHING: f64 = 0.3;
/// One measurement counts as no further than this from the average.
const LARGEST_SURPRISE: f64 = 1.0;
/// An error below this, about a quarter, moves nothing.
const DEAD_BAND: f64 = 0.25;
/// A twentieth. The slowest backend keeps some traffic, so that its recovery shows.
const LOWEST_LEVEL: f64 = -3.0;
const LARGEST_STEP: f64 = 0.2;
/// Each reversal cuts a backend's steps to about a quarter, and each round restores a little.
const SETBACK: f64 = 1.5;
const RECOVERY: f64 = 0.01;
const MOST_CAUTION: f64 = 6.0;
/// Smaller moves are not worth rewriting the table for, and add up until they are.
const SMALLEST_MOVE: f64 = 0.04;
/// The number of rounds for which an error's trend is taken to go on.
const FORESIGHT: f64 = 10.0;

#[derive(Clone, Debug, Default)]
pub struct Feedback {
    /// A probe has passed since the last round.
    measured: bool,
    cost: Option<f64>,
    /// The share that it is heading for, from [`LOWEST_LEVEL`] to 0.
    level: f64,
    /// How far the level was from its target in the last round.
    error: f64,
    /// The sign of the last step.
    direction: f64,
    /// How much recent reversals have shortened its steps.
    caution: f64,
    /// The level that is in force.
    applied: f64,
}

impl Feedback {
    pub fn note_measurement(&mut self) {
        self.measured = true;
    }

    pub fn share(&self) -> u16 {
        (self.applied.exp() * f64::from(FULL_SHARE)).round() as u16
    }

    fn smooth(&mut self, measured: f64) {
        let cost = self.cost.get_or_insert(measured);
        *cost += SMOOTHING * (measured - *cost).clamp(-LARGEST_SURPRISE, LARGEST_SURPRISE);
    }

    fn correct(&mut self, error: f64) {
        // A queue takes time to drain. Pushing on while it does would overshoot.
        let trend = error - mem::replace(&mut self.error, error);
        let foreseen = error + FORESIGHT * trend;
        self.caution = (self.caution - RECOVERY).max(0.0);
        if error.abs() < DEAD_BAND || foreseen * error.signum() < DEAD_BAND {
            return;
        }
        if mem::replace(&mut self.direction, error.signum()) * error < 0.0 {
            self.caution = (self.caution + SETBACK).min(MOST_CAUTION);
        }
        // One reversal is free: it is what a backend's recovery looks like.
        let limit = LARGEST_STEP / (self.caution - SETBACK).max(0.0).exp();
        self.level += (error / 2.0).clamp(-limit, limit);
    }
}

/// One round over the backends that take new flows.
pub fn adjust(mut backends: Vec<&mut Backend>) {
    // One that reports no load must not look idle beside those that do.
    let usual_load = median(backends.iter().filter_map(|backend| backend.load()).collect());
    for backend in backends.iter_mut().filter(|backend| backend.feedback.measured) {
        let latency = backend.latency().unwrap_or_default() + LATENCY_FLOOR;
        let load = backend.load().unwrap_or(usual_load);
        backend.feedback.smooth(latency.as_secs_f64().ln() + load.ln_1p());
    }

    let mut known: Vec<_> = backends
        .into_iter()
        .filter_map(|backend| Some((backend.feedback.cost?, &mut backend.feedback)))
        .collect();
    let lowest_cost = known.iter().map(|(cost, _)| *cost).fold(f64::INFINITY, f64::min);
    let error = |cost: f64, level: f64| (lowest_cost - cost).max(LOWEST_LEVEL) - level;
    // An error that most backends have in common says nothing about the ratios between them.
    let common =
        median(known.iter().map(|(cost, feedback)| error(*cost, feedback.level)).collect());
    for (cost, feedback) in &mut known {
        if mem::take(&mut feedback.measured) {
            feedback.correct(error(*cost, feedback.level) - common);
        }
    }

    let highest = known.iter().map(|(_, feedback)| feedback.level).fold(f64::MIN, f64::max);
    for (_, feedback) in &mut known {
        feedback.level = (feedback.level - highest).max(LOWEST_LEVEL);
    }
    if known.iter().any(|(_, feedback)| (feedback.level - feedback.applied).abs() >= SMALLEST_MOVE)
    {
        known.into_iter().for_each(|(_, feedback)| feedback.applied = feedback.level);
    }
}

/// Zero for no values.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    match values.len() {
        0 => 0.0,
        count => values[(count - 1) / 2].midpoint(values[count / 2]),
    }
}
