//! Building Prometheus families from values that are kept elsewhere.

use prometheus::proto::{self, LabelPair, MetricFamily, MetricType};

fn prometheus_name(name: &str) -> String {
    name.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

pub fn label(name: &str, value: String) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(prometheus_name(name));
    pair.set_value(value);
    pair
}

pub fn family(name: &str, help: &str, kind: MetricType, series: Vec<proto::Metric>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(prometheus_name(name));
    family.set_help(help.into());
    family.set_field_type(kind);
    family.set_metric(series);
    family
}

pub fn gauge(labels: Vec<LabelPair>, value: f64) -> proto::Metric {
    let mut metric = proto::Metric::from_label(labels);
    let mut gauge = proto::Gauge::default();
    gauge.set_value(value);
    metric.set_gauge(gauge);
    metric
}

pub fn counter(labels: Vec<LabelPair>, value: u64) -> proto::Metric {
    let mut metric = proto::Metric::from_label(labels);
    let mut counter = proto::Counter::default();
    counter.set_value(value as f64);
    metric.set_counter(counter);
    metric
}

/// `counts` are not cumulative, and the one after the last bound holds the rest.
pub fn histogram(labels: Vec<LabelPair>, bounds: &[f64], counts: &[u64], sum: f64) -> proto::Metric {
    let buckets = bounds.iter().enumerate().map(|(index, &bound)| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(counts[..=index].iter().sum());
        bucket
    });
    let mut metric = proto::Metric::from_label(labels);
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(counts.iter().sum());
    histogram.set_sample_sum(sum);
    metric.set_histogram(histogram);
    metric
}
