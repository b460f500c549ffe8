//! Writes families of samples in Prometheus's text format, which every scraper and promtool read.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeGaugeValue, text::encode_registry},
    metrics::MetricType,
    registry::Registry,
};

pub type Labels<'a, const N: usize> = [(&'a str, &'a str); N];

pub struct Families<'a>(DescriptorEncoder<'a>);

struct Source<F>(F);

pub fn encode(write: impl Fn(&mut Families) -> fmt::Result + Send + Sync + 'static) -> String {
    let mut registry = Registry::with_prefix("lodestone");
    registry.register_collector(Box::new(Source(write)));
    let mut text = String::new();
    encode_registry(&mut text, &registry).expect("a string takes any text");
    text
}

impl Families<'_> {
    pub fn single(&mut self, name: &str, help: &str, value: impl EncodeGaugeValue) -> fmt::Result {
        self.gauges(name, help, [([], value)])
    }

    pub fn gauges<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a, N>, impl EncodeGaugeValue)>,
    ) -> fmt::Result {
        self.family(MetricType::Gauge, name, help, samples)
    }

    pub fn counters<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a, N>, u64)>,
    ) -> fmt::Result {
        self.family(MetricType::Counter, name, help, samples)
    }

    fn family<'a, const N: usize>(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a, N>, impl EncodeGaugeValue)>,
    ) -> fmt::Result {
        let mut samples = samples.into_iter().peekable();
        if samples.peek().is_none() {
            return Ok(());
        }
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        // Counters too: `encode_counter` would name the sample apart from its family, as only
        // OpenMetrics does.
        samples.try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }
}

impl<F: Fn(&mut Families) -> fmt::Result + Send + Sync + 'static> Collector for Source<F> {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        self.0(&mut Families(encoder))
    }
}

impl<F> fmt::Debug for Source<F> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Source")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_in_a_label_stays_text() {
        let text = encode(|out| {
            out.counters("a_total", "A", [([("route", "x\"} 1\nb{c=\"\\")], 7)])?;
            out.counters::<0>("none_total", "None", [])
        });
        let expected = r#"# HELP lodestone_a_total A
# TYPE lodestone_a_total counter
lodestone_a_total{route="x\"} 1\nb{c=\"\\"} 7
"#;
        assert_eq!(text, expected);
    }
}
