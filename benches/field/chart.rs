//! Draws two bar charts side by side, as SVG.

use std::fmt::Write;

const WIDTH: usize = 720;
const ROW_HEIGHT: usize = 30;
const BAR_HEIGHT: usize = 20;
const LONGEST_BAR: f64 = 200.0;
/// Where the bars of each chart start.
const LEFT: [usize; 2] = [180, 460];
const PEER_COLOUR: &str = "#8c959f";
const OUR_COLOUR: &str = "#0969da";

/// The first row is the peer's.
pub fn bars(titles: [&str; 2], rows: &[(&str, [f64; 2])], caption: &str) -> String {
    let baseline = |line: usize| (line + 1) * ROW_HEIGHT;
    let height = baseline(rows.len() + 1) + ROW_HEIGHT / 2;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}' \
         font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    let text = |svg: &mut String, x: usize, line: usize, text: &str| {
        writeln!(svg, "<text x='{x}' y='{}'>{text}</text>", baseline(line)).unwrap();
    };
    for (line, (name, _)) in (1..).zip(rows) {
        text(&mut svg, 10, line, name);
    }
    for (chart, (title, left)) in titles.into_iter().zip(LEFT).enumerate() {
        text(&mut svg, left, 0, title);
        let values = rows.iter().map(|(_, values)| values[chart]);
        let largest = values.clone().fold(0.0, f64::max);
        for (line, value) in (1..).zip(values) {
            let length = (LONGEST_BAR * value / largest) as usize;
            let top = baseline(line) - BAR_HEIGHT * 3 / 4;
            let colour = if line == 1 { PEER_COLOUR } else { OUR_COLOUR };
            writeln!(
                svg,
                "<rect x='{left}' y='{top}' width='{length}' height='{BAR_HEIGHT}' fill='{colour}'/>"
            )
            .unwrap();
            text(&mut svg, left + length + 6, line, &format!("{value:.1}"));
        }
    }
    text(&mut svg, 10, rows.len() + 1, caption);
    svg + "</svg>\n"
}
