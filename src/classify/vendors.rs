//! The built-in signatures. A vendor has several where its marks differ in strength.

use super::signature::{Pages, Signature};
use crate::Class;

pub(super) fn built_in() -> Vec<Signature> {
    let named = Signature::new;
    vec![
        named("cloudflare-challenge")
            .header("cf-mitigated", "challenge")
            .markup("_cf_chl_opt")
            .markup("cf-browser-verification")
            .markup("__cf_chl_"),
        // Cloudflare's ordinary 5xx pages have this mark too.
        named("cloudflare-block")
            .markup("cf-error-details")
            .with_statuses(&[200, 403]),
        named("aws-waf").header("x-amzn-waf-action", ""),
        named("vercel").header("x-vercel-mitigated", ""),
        // An app can name DataDome's host, or keep PerimeterX's element hidden, in case it is
        // challenged later.
        named("datadome")
            .markup("captcha-delivery.com")
            .only_in(Pages::Refusals),
        named("datadome")
            .shown_tag("captcha-delivery.com/c.js")
            .shown_tag("captcha-delivery.com/i.js")
            .shown_tag("captcha-delivery.com/captcha")
            .shown_tag("captcha-delivery.com/interstitial"),
        named("datadome")
            .markup("var dd=")
            .only_with_markup("captcha-delivery.com"),
        named("perimeterx")
            .markup("px-captcha")
            .only_in(Pages::Refusals),
        named("perimeterx").shown_tag("px-captcha"),
        named("akamai")
            .markup("sec-if-cpt-container")
            .markup("bm-verify"),
        named("imperva")
            .text("Incapsula incident ID")
            .title("Pardon Our Interruption"),
        // Real pages load this script too.
        named("imperva")
            .markup("_Incapsula_Resource")
            .only_in(Pages::Blank),
        named("amazon").markup("/errors/validateCaptcha"),
        named("anubis").markup("id=\"anubis_challenge\""),
        named("google").location("/sorry/index?"),
        named("linkedin").with_statuses(&[999]),
        // Real pages load scripts from this path too.
        named("fastly")
            .title("Client Challenge")
            .only_with_markup("/_fs-ch-"),
        named("fastly").markup("/_fs-ch-").only_in(Pages::Blank),
        named("f5")
            .title("Request Rejected")
            .only_with_text("The requested URL was rejected"),
        named("radware")
            .location("//validate.perfdrive.com")
            .title("Radware Bot Manager Captcha"),
        named("radware")
            .markup("validate.perfdrive.com")
            .only_in(Pages::Blank),
        named("siteground")
            .header("sg-captcha", "")
            .markup("/.well-known/sgcaptcha/"),
        named("sucuri").markup("sucuri_cloudproxy_js"),
        // A waiting room asks everyone to wait, so another exit would only jump the queue.
        named("queue-it")
            .location("queue-it.net/?c=")
            .meaning(Class::Rate),
    ]
}
