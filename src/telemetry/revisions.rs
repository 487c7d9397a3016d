//! The `anteroom_revision_*` metrics. They are made anew at each scrape, so a revision that is forgotten leaves none.

use std::{sync::Arc, time::Duration};

use prometheus::{
    IntCounterVec, IntGaugeVec, Opts,
    core::Collector,
    proto::{Bucket, Histogram, LabelPair, Metric, MetricFamily, MetricType},
};

use super::{
    answers::Answers,
    metrics::{CLASSES, SECONDS},
};

const LABEL: &str = "revision";

pub struct RevisionUsage {
    pub name: String,
    pub percent: u8,
    pub ready_replicas: usize,
    pub queued: usize,
    pub in_flight: usize,
    pub memory_bytes: u64,
    pub answers: Arc<Answers>,
}

pub fn gather(revisions: &[&RevisionUsage]) -> prometheus::Result<Vec<MetricFamily>> {
    if revisions.is_empty() {
        return Ok(Vec::new());
    }
    let options = |name: &str, help: &str| Opts::new(name, help).namespace("anteroom").subsystem(LABEL);
    let gauge = |name: &str, help: &str, read: fn(&RevisionUsage) -> i64| {
        let family = IntGaugeVec::new(options(name, help), &[LABEL])?;
        for revision in revisions {
            family.with_label_values(&[&revision.name]).set(read(revision));
        }
        prometheus::Result::Ok(family.collect())
    };
    let responses =
        IntCounterVec::new(options("responses_total", "Its answers, by class of status."), &[LABEL, "class"])?;
    for revision in revisions {
        for (class, count) in CLASSES.into_iter().zip(revision.answers.totals().by_class) {
            responses.with_label_values(&[revision.name.as_str(), class]).inc_by(count);
        }
    }
    let mut times = MetricFamily::default();
    times.set_name("anteroom_revision_response_start_seconds".into());
    times.set_help("From a request's arrival to the start of its answer.".into());
    times.set_field_type(MetricType::HISTOGRAM);
    times.set_metric(revisions.iter().copied().map(response_times).collect());
    let families = [
        gauge("traffic_percent", "Its share of the requests.", |it| it.percent.into())?,
        gauge("ready_replicas", "Its replicas that pass their probe.", |it| it.ready_replicas as i64)?,
        gauge("queue_length", "Requests that wait for it.", |it| it.queued as i64)?,
        gauge("requests_in_flight", "Requests that hold one of its slots.", |it| it.in_flight as i64)?,
        gauge("memory_bytes", "The resident memory of its processes.", |it| it.memory_bytes as i64)?,
        responses.collect(),
        vec![times],
    ];
    Ok(families.concat())
}

fn response_times(revision: &RevisionUsage) -> Metric {
    let totals = revision.answers.totals();
    let bucket = |&seconds: &f64| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(seconds);
        bucket.set_cumulative_count(totals.count_within(Duration::from_secs_f64(seconds)));
        bucket
    };
    let mut histogram = Histogram::default();
    let mut label = LabelPair::default();
    let mut metric = Metric::default();
    histogram.set_bucket(SECONDS.iter().map(bucket).collect());
    histogram.set_sample_count(totals.count().total);
    histogram.set_sample_sum(totals.time.as_secs_f64());
    label.set_name(LABEL.into());
    label.set_value(revision.name.clone());
    metric.set_label(vec![label]);
    metric.set_histogram(histogram);
    metric
}
