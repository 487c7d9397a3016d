//! Adding a model's metrics to ours, in Prometheus's text format. No I/O.
//!
//! One bad line makes Prometheus reject a whole scrape, so only lines that are known to be valid are passed on.

use std::collections::HashSet;

use tracing::debug;

/// Stops once `text` has grown by `max_bytes`. A label that a series already has keeps the model's value.
pub fn append(text: &mut String, model: &str, labels: &[(&str, String)], max_bytes: usize) {
    let ours: Vec<String> = text.lines().filter_map(description).map(|(_, name, _)| name.to_owned()).collect();
    let mut described = HashSet::new();
    let mut sampled = HashSet::new();
    let end = text.len() + max_bytes;
    for line in model.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if text.len() >= end {
            return tracing::warn!("the model's metrics are incomplete: with their labels they are too large");
        }
        if let Some((keyword, name, rest)) = description(line) {
            // A family may be described only once, and both sides may have a `target_info`.
            let is_late = keyword == "TYPE" && sampled.contains(name);
            if !is_late && !ours.iter().any(|own| own == name) && described.insert((keyword, name)) {
                text.extend(["# ", keyword, " ", name, " ", rest, "\n"]);
            }
        } else if let Some(sample) = Sample::parse(line) {
            sampled.insert(sample.name);
            sample.write(text, labels);
        } else if !line.is_empty() && !line.starts_with('#') {
            debug!("a line of the model's metrics is not valid, and is left out");
        }
    }
}

/// A `HELP` or `TYPE` line, as its keyword, the family's name and the rest.
fn description(line: &str) -> Option<(&str, &str, &str)> {
    let (keyword, rest) = line.strip_prefix('#')?.trim_start().split_once(' ')?;
    let (name, rest) = take_name(rest.trim_start())?;
    let rest = rest.strip_prefix([' ', '\t'])?.trim_start();
    let is_valid = match keyword {
        "HELP" => rest.split(r"\\").all(|piece| !piece.replace(r"\n", "").contains('\\')),
        "TYPE" => ["counter", "gauge", "histogram", "summary", "untyped"].contains(&rest),
        _ => false,
    };
    is_valid.then_some((keyword, name, rest))
}

fn take_name(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|it: char| !it.is_ascii_alphanumeric() && it != '_' && it != ':').unwrap_or(text.len());
    (end > 0 && !text.starts_with(|it: char| it.is_ascii_digit())).then(|| text.split_at(end))
}

/// From after an opening quote: the text up to the closing one, still escaped, and what follows that.
fn take_quoted(text: &str) -> Option<(&str, &str)> {
    let mut bytes = text.bytes().enumerate();
    loop {
        match bytes.next()? {
            (end, b'"') => return Some((&text[..end], &text[end + 1..])),
            (_, b'\\') => drop(bytes.next().filter(|(_, escaped)| b"\\\"n".contains(escaped))?),
            _ => {}
        }
    }
}

struct Sample<'a> {
    name: &'a str,
    labels: Vec<(&'a str, &'a str)>,
    value: &'a str,
    timestamp: Option<&'a str>,
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, mut rest) = take_name(line)?;
        let mut labels = Vec::new();
        if let Some(mut inside) = rest.trim_start().strip_prefix('{') {
            while !inside.trim_start().starts_with('}') {
                let (label, after) = take_name(inside.trim_start()).filter(|(label, _)| !label.contains(':'))?;
                let (value, after) =
                    take_quoted(after.trim_start().strip_prefix('=')?.trim_start().strip_prefix('"')?)?;
                labels.push((label, value));
                inside = after.trim_start().strip_prefix(',').unwrap_or(after);
            }
            rest = inside.trim_start().strip_prefix('}')?;
        } else if !rest.starts_with([' ', '\t']) {
            return None;
        }
        // The label stands for the series' name, and so may not be written out.
        labels.retain(|&(label, _)| label != "__name__");
        let is_number = |value: &str| value.parse::<f64>().is_ok();
        let has_bounds =
            labels.iter().all(|&(label, value)| label != "le" || !name.ends_with("_bucket") || is_number(value));
        let distinct: HashSet<_> = labels.iter().map(|(label, _)| label).collect();
        // After a `#` comes an exemplar of OpenMetrics, which this format lacks.
        let mut words = rest.split_ascii_whitespace().take_while(|&word| word != "#");
        let value = words.next().filter(|value| is_number(value))?;
        // OpenMetrics has seconds here, where this format has whole milliseconds.
        let timestamp = words.next().filter(|time| time.parse::<i64>().is_ok());
        (has_bounds && distinct.len() == labels.len()).then_some(Self { name, labels, value, timestamp })
    }

    fn write(&self, text: &mut String, added: &[(&str, String)]) {
        let added = added.iter().filter(|(name, _)| self.labels.iter().all(|(own, _)| own != name));
        let added =
            added.map(|(name, value)| (*name, value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")));
        let own = self.labels.iter().map(|&(name, value)| (name, value.to_owned()));
        let labels: Vec<_> = own.chain(added).map(|(name, value)| format!("{name}=\"{value}\"")).collect();
        text.extend([self.name, "{", &labels.join(","), "} ", self.value]);
        text.extend(self.timestamp.into_iter().flat_map(|timestamp| [" ", timestamp]).chain(["\n"]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_lines_get_the_labels_and_others_are_left_out() {
        const OURS: &str = "# TYPE target_info gauge\n";
        for (line, expected) in [
            ("untyped 1", r#"untyped{r="a\"b"} 1"#),
            ("a:b{} -Inf 17\r", r#"a:b{r="a\"b"} -Inf 17"#),
            (r#"a { x = "} \" \\", } NaN"#, r#"a{x="} \" \\",r="a\"b"} NaN"#),
            (r#"a{__name__="b",x="1"} 1"#, r#"a{x="1",r="a\"b"} 1"#),
            ("a 1\n# TYPE a gauge\na_bucket{le=\"low\"} 1", r#"a{r="a\"b"} 1"#),
            (r#"a{r="own"} 1e3"#, r#"a{r="own"} 1e3"#),
            (r##"a_total 1 1.5 # {id="7"} 1"##, r#"a_total{r="a\"b"} 1"#),
            ("# HELP a Says \\n é\n# HELP a again\n# TYPE a counter", "# HELP a Says \\n é\n# TYPE a counter"),
            ("# TYPE target_info gauge\n# TYPE a unknown\n# HELP a \\x\n# EOF", ""),
            ("<html>\nnot found\na\n1a 1\na-1\na{x=1} 1\na{x=\"1} 1\na{x=\"1\",x=\"2\"} 1\na{x=\"\\é\"} 1", ""),
        ] {
            let mut text = OURS.to_owned();
            append(&mut text, line, &[("r", "a\"b".into())], 1000);
            assert_eq!(text[OURS.len()..].trim_end(), expected);
        }
    }
}
