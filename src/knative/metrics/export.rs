//! The two ways out: Prometheus families for a scrape, and OTLP for a push.

use std::time::{Duration, SystemTime};

use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    common::v1::KeyValue,
    metrics::v1::{self as otel, metric::Data, number_data_point},
};
use prometheus::proto::{self, LabelPair, MetricFamily, MetricType};
use tokio_util::sync::CancellationToken;

use super::{
    RequestMetrics,
    families::{self, family, gauge, label},
    series::{Attributes, QUEUE_DEPTH, Unit, Value},
};
use crate::{
    knative::semantics::{HTTP, KNATIVE, Scope},
    telemetry::{
        metrics::{Dropped, metrics},
        otlp::{self, Collector, Delivery, Exporter, unix_nanos},
    },
};

impl RequestMetrics {
    pub fn prometheus(&self) -> Vec<MetricFamily> {
        let mut families = Vec::new();
        for (instrument, series) in self.histograms() {
            let series = series.iter().map(|(attributes, histogram)| {
                let labels = labels(attributes, instrument.scope());
                families::histogram(labels, instrument.unit.bounds(), &histogram.counts, histogram.sum)
            });
            let suffix = if matches!(instrument.unit, Unit::Seconds) { "seconds" } else { "bytes" };
            let name = format!("{}.{suffix}", instrument.name);
            families.push(family(&name, instrument.description, MetricType::HISTOGRAM, series.collect()));
        }
        if let Some(depth) = self.queue_depth() {
            let series = vec![gauge(labels(&Attributes::new(), KNATIVE), depth as f64)];
            families.push(family(QUEUE_DEPTH.0, QUEUE_DEPTH.1, MetricType::GAUGE, series));
        }
        let resource = self.resource.iter().map(|(key, value)| label(key, value.clone())).collect();
        families.push(family(
            "target_info",
            "What these metrics are about.",
            MetricType::GAUGE,
            vec![gauge(resource, 1.)],
        ));
        families
    }

    /// Exports once more after `stop`. `own` gathers anteroom's metrics, which go along.
    pub async fn push(
        &self,
        collector: Collector,
        interval: Duration,
        own: impl Fn() -> Vec<MetricFamily>,
        stop: CancellationToken,
    ) {
        // An export is not worth retrying once the next is due.
        let mut exporter = Exporter::new(collector, interval, stop.clone());
        let mut is_last = false;
        while !is_last {
            is_last = tokio::time::timeout(interval, stop.cancelled()).await.is_ok();
            // The values are cumulative, so the next export makes up for a lost one.
            if exporter.export(&self.otlp(&own())).await != Delivery::Whole {
                metrics().dropped(Dropped::MetricExport, 1);
            }
        }
    }

    fn otlp(&self, own: &[MetricFamily]) -> ExportMetricsServiceRequest {
        let times = Times { start: unix_nanos(self.started), now: unix_nanos(SystemTime::now()) };
        let mut all = Vec::new();
        for (instrument, series) in self.histograms() {
            let bounds = instrument.unit.bounds();
            let points = series.iter().map(|(attributes, histogram)| {
                times.histogram(
                    key_values(attributes),
                    bounds.into(),
                    histogram.counts[..=bounds.len()].into(),
                    histogram.sum,
                )
            });
            let unit = if matches!(instrument.unit, Unit::Seconds) { "s" } else { "By" };
            all.push((
                instrument.scope(),
                metric(instrument.name, instrument.description, unit, histogram(points.collect())),
            ));
        }
        if let Some(depth) = self.queue_depth() {
            let point = times.number(Vec::new(), number_data_point::Value::AsInt(depth as i64));
            all.push((
                KNATIVE,
                metric(
                    QUEUE_DEPTH.0,
                    QUEUE_DEPTH.1,
                    "{request}",
                    Data::Gauge(otel::Gauge { data_points: vec![point] }),
                ),
            ));
        }
        const OWN: Scope = Scope { name: "anteroom", version: env!("CARGO_PKG_VERSION") };
        all.extend(own.iter().map(|family| (OWN, times.convert(family))));

        let scopes = [KNATIVE, HTTP, OWN].map(|scope| otel::ScopeMetrics {
            scope: Some(scope.to_otlp()),
            metrics: all.extract_if(.., |(of, _)| *of == scope).map(|(_, metric)| metric).collect(),
            ..Default::default()
        });
        let scope_metrics = scopes.into_iter().filter(|scope| !scope.metrics.is_empty()).collect();
        let resource = Some(otlp::resource(&self.resource));
        ExportMetricsServiceRequest {
            resource_metrics: vec![otel::ResourceMetrics { resource, scope_metrics, ..Default::default() }],
        }
    }
}

fn labels(attributes: &Attributes, scope: Scope) -> Vec<LabelPair> {
    let own = attributes.iter().map(|(name, value)| match value {
        Value::Text(text) => label(name, text.clone()),
        Value::Number(number) => label(name, number.to_string()),
    });
    let scope = [("otel_scope_name", scope.name), ("otel_scope_schema_url", ""), ("otel_scope_version", scope.version)];
    let mut labels: Vec<_> = own.chain(scope.map(|(name, value)| label(name, value.into()))).collect();
    labels.sort_by(|a, b| a.name().cmp(b.name()));
    labels
}

fn key_values(attributes: &Attributes) -> Vec<KeyValue> {
    let convert = |(key, value): (&&str, &Value)| match value {
        Value::Text(text) => otlp::text(key, text),
        Value::Number(number) => otlp::integer(key, *number),
    };
    attributes.iter().map(convert).collect()
}

const CUMULATIVE: i32 = otel::AggregationTemporality::Cumulative as i32;

fn metric(name: &str, description: &str, unit: &str, data: Data) -> otel::Metric {
    otel::Metric {
        name: name.into(),
        description: description.into(),
        unit: unit.into(),
        data: Some(data),
        ..Default::default()
    }
}

fn histogram(data_points: Vec<otel::HistogramDataPoint>) -> Data {
    Data::Histogram(otel::Histogram { data_points, aggregation_temporality: CUMULATIVE })
}

struct Times {
    start: u64,
    now: u64,
}

impl Times {
    fn number(&self, attributes: Vec<KeyValue>, value: number_data_point::Value) -> otel::NumberDataPoint {
        otel::NumberDataPoint {
            attributes,
            start_time_unix_nano: self.start,
            time_unix_nano: self.now,
            value: Some(value),
            ..Default::default()
        }
    }

    fn histogram(
        &self,
        attributes: Vec<KeyValue>,
        explicit_bounds: Vec<f64>,
        bucket_counts: Vec<u64>,
        sum: f64,
    ) -> otel::HistogramDataPoint {
        otel::HistogramDataPoint {
            attributes,
            start_time_unix_nano: self.start,
            time_unix_nano: self.now,
            count: bucket_counts.iter().sum(),
            sum: Some(sum),
            bucket_counts,
            explicit_bounds,
            ..Default::default()
        }
    }

    fn convert(&self, family: &MetricFamily) -> otel::Metric {
        let attributes = |metric: &proto::Metric| {
            metric.get_label().iter().map(|pair| otlp::text(pair.name(), pair.value())).collect()
        };
        let numbers = |read: fn(&proto::Metric) -> f64| {
            family
                .get_metric()
                .iter()
                .map(|it| self.number(attributes(it), number_data_point::Value::AsDouble(read(it))))
                .collect()
        };
        let point = |metric: &proto::Metric| {
            let source = metric.get_histogram();
            let totals =
                source.get_bucket().iter().map(proto::Bucket::cumulative_count).chain([source.get_sample_count()]);
            let counts = totals.scan(0, |below, total| Some(total.saturating_sub(std::mem::replace(below, total))));
            let bounds = source.get_bucket().iter().map(proto::Bucket::upper_bound);
            self.histogram(attributes(metric), bounds.collect(), counts.collect(), source.get_sample_sum())
        };
        let data = match family.get_field_type() {
            MetricType::HISTOGRAM => histogram(family.get_metric().iter().map(point).collect()),
            MetricType::COUNTER => Data::Sum(otel::Sum {
                data_points: numbers(|it| it.get_counter().get_value()),
                aggregation_temporality: CUMULATIVE,
                is_monotonic: true,
            }),
            _ => Data::Gauge(otel::Gauge { data_points: numbers(|it| it.get_gauge().get_value()) }),
        };
        metric(family.name(), family.help(), "", data)
    }
}
