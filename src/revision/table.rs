//! The traffic table: what share of the requests each revision is meant to get. No I/O.

use std::{cmp::Reverse, collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::upstream::RevisionId as Id;

const MAX_REVISIONS: usize = 10;

/// From 0 to 100.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u8")]
pub struct Percent(u8);

impl Percent {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(100);

    pub fn get(self) -> u8 {
        self.0
    }
}

impl TryFrom<u8> for Percent {
    type Error = &'static str;

    fn try_from(number: u8) -> Result<Self, Self::Error> {
        if number <= 100 { Ok(Self(number)) } else { Err("expected a whole percentage from 0 to 100") }
    }
}

impl FromStr for Percent {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().trim_end_matches('%').trim_end().parse().unwrap_or(u8::MAX).try_into()
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub revision: Id,
    pub percent: Percent,
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (revision, percent) = text.split_once('=').ok_or("expected REVISION=PERCENT, such as 5=10")?;
        Ok(Self { revision: revision.parse()?, percent: percent.parse()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WrongShares {
    #[error("revision {0} is named twice")]
    Repeated(Id),
    #[error("the shares add up to {0}%, which is more than 100%")]
    TooMuch(usize),
    #[error("the shares add up to {0}%, and no other revision has traffic to take the rest; name one, as in 1=90 2=10")]
    TooLittle(usize),
    #[error("at most {MAX_REVISIONS} revisions can share the traffic")]
    TooMany,
}

/// A table is empty or adds up to 100, and holds no share of 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TrafficTable(BTreeMap<Id, Percent>);

impl TrafficTable {
    pub fn all_to(revision: Id) -> Self {
        Self([(revision, Percent::ALL)].into())
    }

    pub fn percent(&self, revision: Id) -> Percent {
        self.0.get(&revision).copied().unwrap_or_default()
    }

    pub fn contains(&self, revision: Id) -> bool {
        self.0.contains_key(&revision)
    }

    /// Oldest first.
    pub fn revisions(&self) -> impl DoubleEndedIterator<Item = Id> + Clone + '_ {
        self.0.keys().copied()
    }

    pub fn shares(&self) -> impl Iterator<Item = Share> + '_ {
        self.0.iter().map(|(&revision, &percent)| Share { revision, percent })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_split(&self) -> bool {
        self.0.len() > 1
    }

    /// The one with the largest share, or the oldest of several.
    pub fn main(&self) -> Option<Id> {
        self.revisions().min_by_key(|&revision| Reverse(self.percent(revision)))
    }

    /// The revisions that are not named share the rest in their present proportions.
    pub fn with(&self, named: &[Share]) -> Result<Self, WrongShares> {
        let mut table = BTreeMap::new();
        for &Share { revision, percent } in named {
            if table.insert(revision, percent).is_some() {
                return Err(WrongShares::Repeated(revision));
            }
        }
        let sum: usize = named.iter().map(|share| usize::from(share.percent.0)).sum();
        let rest = 100_usize.checked_sub(sum).ok_or(WrongShares::TooMuch(sum))?;
        let others: Vec<Share> = self.shares().filter(|share| !table.contains_key(&share.revision)).collect();
        if others.is_empty() && rest > 0 {
            return Err(WrongShares::TooLittle(sum));
        }
        table.extend(apportion(rest, others));
        table.retain(|_, percent| *percent > Percent::NONE);
        if table.len() > MAX_REVISIONS { Err(WrongShares::TooMany) } else { Ok(Self(table)) }
    }

    /// `None` if no revision would be left.
    pub fn without(&self, is_out: impl Fn(Id) -> bool) -> Option<Self> {
        let out = self.revisions().filter(|&revision| is_out(revision));
        self.with(&out.map(|revision| Share { revision, percent: Percent::NONE }).collect::<Vec<_>>()).ok()
    }
}

/// By largest remainder, so that rounding loses nothing.
fn apportion(rest: usize, mut weights: Vec<Share>) -> impl Iterator<Item = (Id, Percent)> {
    let whole: usize = weights.iter().map(|share| usize::from(share.percent.0)).sum();
    let scaled = move |share: &Share| usize::from(share.percent.0) * rest;
    let left_over = rest - weights.iter().map(|share| scaled(share) / whole).sum::<usize>();
    weights.sort_by_key(|share| Reverse(scaled(share) % whole));
    weights.into_iter().enumerate().map(move |(rank, share)| {
        (share.revision, Percent((scaled(&share) / whole + usize::from(rank < left_over)) as u8))
    })
}

impl fmt::Display for TrafficTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shares: Vec<_> = self.shares().map(|Share { revision, percent }| format!("{revision} {percent}")).collect();
        f.write_str(&shares.join(", "))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;

    pub fn shares(text: &str) -> Vec<Share> {
        text.split(',').map(|share| share.parse().unwrap()).collect()
    }

    #[test]
    fn what_is_not_named_shares_the_rest_in_its_present_proportions() {
        let table = TrafficTable::default().with(&shares("1=60,2=30,3=10")).unwrap();
        let with = |text| table.with(&shares(text)).map(|table| table.to_string());
        assert_eq!(with("4 = 50 %").unwrap(), "00001 30%, 00002 15%, 00003 5%, 00004 50%");
        assert_eq!(with("3=0").unwrap(), "00001 67%, 00002 33%");
        assert_eq!(with("00003=100%").unwrap(), "00003 100%");
        assert_eq!(with("1=70,2=40"), Err(WrongShares::TooMuch(110)));
        assert_eq!(with("1=10,2=10,3=10"), Err(WrongShares::TooLittle(30)));
        assert_eq!(with("1=10,01=10"), Err(WrongShares::Repeated(Id::FIRST)));
        assert_eq!(with("4=1,5=1,6=1,7=1,8=1,9=1,10=1,11=1"), Err(WrongShares::TooMany));
        assert!(["5", "5=", "=5", "5=101", "5=-1", "5=0.5", "new=5"].iter().all(|text| text.parse::<Share>().is_err()));
    }

    proptest! {
        #![proptest_config(crate::properties::seeded())]

        #[test]
        fn a_table_always_adds_up_and_is_off_by_less_than_one(changes in prop::collection::vec((1..7u8, 0..=100u8), 0..20)) {
            let mut table = TrafficTable::all_to(Id::FIRST);
            for (revision, percent) in changes {
                let named = shares(&format!("{revision}={percent}"));
                let Ok(next) = table.with(&named) else { continue };
                prop_assert_eq!(next.shares().map(|share| share.percent.0).sum::<u8>(), 100);
                prop_assert_eq!(next.percent(named[0].revision).0, percent);
                let factor = f64::from(100 - percent) / f64::from(100 - table.percent(named[0].revision).0);
                for other in table.shares().filter(|share| share.revision != named[0].revision) {
                    prop_assert!((f64::from(next.percent(other.revision).0) - f64::from(other.percent.0) * factor).abs() < 1.0);
                }
                table = next;
            }
        }
    }
}
