//! W3C trace context, and the decision to sample.

use crate::message::Name;

pub const TRACEPARENT: Name = Name::new("Traceparent");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace: u128,
    pub span: u64,
    pub sampled: bool,
    /// The caller's word that the trace id is random. These two are the only flags defined, and others must be cleared.
    pub is_random: bool,
}

impl TraceParent {
    pub fn parse(header: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(header).ok()?.split('-');
        let mut hex = |digits: usize| {
            let is_hex = |field: &&str| {
                field.len() == digits && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
            };
            u128::from_str_radix(fields.next().filter(is_hex)?, 16).ok()
        };
        let version = hex(2)?;
        let trace = hex(32)?;
        let span = hex(16)?;
        let flags = hex(2)?;
        // Later versions may add fields.
        let is_valid = version != 0xff && (version != 0 || fields.next().is_none()) && trace != 0 && span != 0;
        is_valid.then_some(Self { trace, span: span as u64, sampled: flags & 1 != 0, is_random: flags & 2 != 0 })
    }

    pub fn header(&self) -> String {
        let flags = u8::from(self.sampled) | u8::from(self.is_random) << 1;
        format!("00-{:032x}-{:016x}-{flags:02x}", self.trace, self.span)
    }
}

pub fn new_span_id() -> u64 {
    fastrand::u64(1..)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sampler {
    /// Whatever the caller decided.
    Ratio(f64),
    /// As the caller decided, and by this ratio without one.
    ParentOr(f64),
}

impl Sampler {
    pub fn child_of(self, parent: Option<TraceParent>) -> TraceParent {
        let trace = parent.map_or_else(|| fastrand::u128(1..), |parent| parent.trace);
        let sampled = match (self, parent) {
            (Self::ParentOr(_), Some(parent)) => parent.sampled,
            // By the low half of the id, as OpenTelemetry's SDKs do, so that all hops of a trace agree.
            (Self::Ratio(rate) | Self::ParentOr(rate), _) => (trace as u64 >> 1) < (rate * 2f64.powi(63)) as u64,
        };
        TraceParent { trace, span: new_span_id(), sampled, is_random: parent.is_some_and(|parent| parent.is_random) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

    #[test]
    fn only_a_valid_header_is_a_parent() {
        assert_eq!(TraceParent::parse(VALID.as_bytes()).unwrap().header(), VALID);
        assert!(TraceParent::parse(format!("01{}-later", &VALID[2..]).as_bytes()).is_some());
        let zero_span = VALID.replace("b7ad6b7169203331", "0000000000000000");
        for bad in
            ["", &VALID[..54], &VALID.to_uppercase(), &format!("{VALID}-x"), &format!("ff{}", &VALID[2..]), &zero_span]
        {
            assert_eq!(TraceParent::parse(bad.as_bytes()), None, "{bad}");
        }
    }

    #[test]
    fn rates_of_zero_and_one_overrule_the_parent_and_others_follow_it() {
        let parent = |sampled| Some(TraceParent { trace: u128::MAX, span: 1, sampled, is_random: false });
        assert!(Sampler::Ratio(1.).child_of(parent(false)).sampled);
        assert!(!Sampler::Ratio(0.).child_of(parent(true)).sampled);
        assert!(Sampler::ParentOr(0.001).child_of(parent(true)).sampled);
        assert!(!Sampler::ParentOr(0.999).child_of(parent(false)).sampled);
        fastrand::seed(1);
        let sampled = (0..10_000).filter(|_| Sampler::ParentOr(0.1).child_of(None).sampled).count();
        assert!((900..1100).contains(&sampled), "{sampled}");
    }
}
