//! Sums up the turns of a benchmark.

pub fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

/// The value that `part` of them lie below, interpolated between its two neighbours.
pub fn quantile(mut values: Vec<f64>, part: f64) -> f64 {
    assert!(!values.is_empty(), "nothing was measured");
    values.sort_unstable_by(f64::total_cmp);
    let place = (values.len() - 1) as f64 * part;
    let [below, above] = [place.floor(), place.ceil()].map(|place| values[place as usize]);
    below + (above - below) * place.fract()
}
