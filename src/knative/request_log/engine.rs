//! Any Go template, by the template engine.

use std::collections::HashMap;

use gtmpl_ng::{Context, FuncError, Template, Value, funcs};

use super::fields::{self, Arrival, Ending, Field};
use crate::{
    knative::{Identity, header, headers::ORIGINAL_HOST, text},
    message::{
        Headers,
        names::{FORWARDED, HOST, TRANSFER_ENCODING},
    },
    proxy::forwarded,
};

pub struct Engine {
    template: Template,
    revision: Value,
    /// Copying every header is most of the cost, and few templates want them.
    uses_headers: bool,
}

pub struct Begun {
    engine: &'static Engine,
    request: Value,
    trace_id: String,
    method: http::Method,
    target: String,
}

fn object(fields: impl IntoIterator<Item = (&'static str, Value)>) -> Value {
    Value::Object(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

impl Engine {
    pub fn new(source: &str, identity: &Identity) -> anyhow::Result<Self> {
        let mut template = Template::default();
        template.add_funcs(&[("js", js as gtmpl_ng::Func), ("index", index), ("headerGet", header_get)]);
        template.parse(adapt(source))?;
        let revision = object(fields::revision(identity).map(|(name, value)| (name, value.into())));
        Ok(Self { template, revision, uses_headers: source.contains("Header") })
    }

    pub fn begin(&'static self, arrival: &Arrival<'_>) -> Begun {
        let head = &arrival.request.head;
        let value = |(name, field): (_, Field)| (name, field(arrival).into_owned().into());
        let request = object(fields::REQUEST.map(value).into_iter().chain([
            ("URL", object(fields::URL.map(value))),
            ("ContentLength", fields::content_length(arrival).into()),
            ("Header", if self.uses_headers { header_map(&head.headers) } else { Value::Nil }),
        ]));
        let trace_id = fields::trace_id(arrival).into();
        let target = fields::target(arrival).into();
        Begun { engine: self, request, trace_id, method: head.method.clone(), target }
    }
}

/// About what a `Begun` takes: its maps, the headers, and the target several times.
pub fn footprint(arrival: &Arrival<'_>) -> usize {
    let head = &arrival.request.head;
    2048 + head.headers.footprint() + 6 * head.path_and_query().len()
}

impl Begun {
    pub fn finish(self, &Ending { code, size, latency }: &Ending) -> String {
        let Self { engine, request, trace_id, method, target } = self;
        let data = object([
            ("Request", request),
            ("Response", object([("Code", code.into()), ("Size", size.into()), ("Latency", latency.into())])),
            ("Revision", engine.revision.clone()),
            ("TraceID", trace_id.into()),
        ]);
        engine.template.render(&Context::from(data)).unwrap_or_else(|_| {
            format!("Invalid request log template: method: {method}, response code: {code}, latency: {latency}, url: {target}")
        })
    }
}

/// What `js` makes of a text.
pub fn escape(text: &str) -> String {
    js(&[text.into()]).map_or_else(|error| error.to_string(), |escaped| escaped.to_string())
}

/// Rewrites what needs Go's methods, which the template engine lacks.
fn adapt(source: &str) -> String {
    // Knative 1.20's default prints this header unescaped, inside a JSON string.
    let source = source
        .replace(r#"{{index .Request.Header "X-B3-Traceid"}}"#, r#"{{js (index .Request.Header "X-B3-Traceid")}}"#);
    let adapt_action = |piece: &str| match piece.split_once("{{") {
        Some((text, action)) => format!("{text}{{{{{}", adapt_names(action)),
        None => piece.to_owned(),
    };
    source.split_inclusive("}}").map(adapt_action).collect()
}

fn adapt_names(action: &str) -> String {
    let ends_name = |character: char| !character.is_alphanumeric() && !"$._".contains(character);
    let words = action.split_inclusive(ends_name).map(|word| {
        let (name, rest) = word.split_at(word.find(ends_name).unwrap_or(word.len()));
        match name.strip_suffix(".Get") {
            Some("") => format!("headerGet .{rest}"),
            Some(receiver) => format!("headerGet {receiver}{rest}"),
            None if name.ends_with(".URL") => format!("{name}.String{rest}"),
            None => word.to_owned(),
        }
    });
    words.collect()
}

/// Go's writes `\'`, and five-digit escapes beyond the basic plane. JSON has neither.
fn js(arguments: &[Value]) -> Result<Value, FuncError> {
    let text = funcs::print(arguments)?.to_string();
    let mut escaped = String::new();
    let is_astral = |character| character > '\u{ffff}';
    for piece in text.split_inclusive(is_astral) {
        let basic = piece.trim_end_matches(is_astral);
        escaped += &funcs::js(&[basic.into()])?.to_string().replace(r"\'", r"\u0027");
        escaped += &piece[basic.len()..];
    }
    Ok(escaped.into())
}

/// In Go a missing header is an empty list.
fn index(arguments: &[Value]) -> Result<Value, FuncError> {
    Ok(match funcs::index(arguments)? {
        Value::NoValue | Value::Nil => Value::Array(Vec::new()),
        found => found,
    })
}

fn header_get(arguments: &[Value]) -> Result<Value, FuncError> {
    let [Value::Map(headers), Value::String(name)] = arguments else {
        return Err(FuncError::Generic("Header.Get takes one header name".into()));
    };
    Ok(match headers.get(&canonical(name)) {
        Some(Value::Array(values)) => values.first().cloned(),
        _ => None,
    }
    .unwrap_or_else(|| "".into()))
}

/// `x-b3-traceid` becomes `X-B3-Traceid`.
fn canonical(name: &str) -> String {
    let starts_word = std::iter::once('-').chain(name.chars()).map(|previous| previous == '-');
    name.chars()
        .zip(starts_word)
        .map(|(letter, starts)| if starts { letter.to_ascii_uppercase() } else { letter.to_ascii_lowercase() })
        .collect()
}

fn header_map(headers: &Headers) -> Value {
    let mut map = HashMap::<_, Vec<Value>>::new();
    for (name, value) in
        headers.iter().filter(|(name, _)| ![HOST, TRANSFER_ENCODING, ORIGINAL_HOST].iter().any(|it| it.is(name)))
    {
        map.entry(canonical(&text(name))).or_default().push(text(value).into());
    }
    if header(headers, FORWARDED).is_empty() {
        map.extend(forwarded::build(headers).map(|value| ("Forwarded".into(), vec![text(&value).into()])));
    }
    Value::Map(map.into_iter().map(|(name, values)| (name, Value::Array(values))).collect())
}
